# Invented for this project: the slides give no data.
alpha <- 2.5
beta <- 0.4
