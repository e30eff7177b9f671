# Invented for this project: the slides give no data.
y <- c(21.3, 18.9, 23.4, 20.1, 19.6, 24.2, 22, 20.8)
sigma <- 2.5
prior.mean <- 18
prior.sd <- 2
