# Every covariate.
chosen <- 1:8
