# Invented for this project: the slides give no data.
score <- c(58, 71, 49, 66)
noise.sd <- 12
population.mean <- 50
population.sd <- 8
