structure(list(y = c(1.5, NA, -2), k = c(1L, NA, 3L), g = structure(c(2L, 
NA, 1L), levels = c("a", "b"), class = "factor"), label = c("p", 
"q", "r")), class = "data.frame", row.names = c(NA, -3L))
