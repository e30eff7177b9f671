# Invented for this project: the slides give no data.
y <- c(3.2, 7.4, 1.1, 5.9, 4.6, 0.8, 6.7, 2.5, 5, 3.8)
alpha <- 4
beta <- 5
