# Invented for this project: the slides give no data.
trees <- c(2, 6, 1, 3, 4, 0, 3, 5, 2, 3)
prior.mean <- 5
