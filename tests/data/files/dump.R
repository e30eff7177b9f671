N <-
3L
y <-
c(1.5, NA, -2)
k <-
c(1L, NA, 3L)
flag <-
c(TRUE, NA, FALSE)
Y <-
structure(c(1L, 3L, 5L, 2L, NA, 6L), dim = 3:2, dimnames = list(
    NULL, c("left", "right")))
A <-
structure(1:12, dim = c(2L, 3L, 2L))
g <-
structure(c(2L, NA, 1L), levels = c("a", "b"), class = "factor")
D <-
structure(list(u = c(1, 2, 3), v = 4:6), class = "data.frame", row.names = c(NA, 
-3L))
Z <-
structure(c(-1, 0, 1, -1, 0, 1), dim = 3:2, dimnames = list(NULL, 
    c("a", "b")), "`scaled:center`" = c(a = 2, b = 4), "`scaled:scale`" = c(a = 1, 
b = 2))
series <-
structure(c(3, 1, 2), tsp = c(1990, 1992, 1), class = "ts")
note <-
"déjà vu"
