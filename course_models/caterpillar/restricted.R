# The covariates whose 95% intervals leave out 0 in the full model.
chosen <- c(1, 2, 7)
