# The covariances that known-covariances.bug takes as given.
noise.sd <- 1
between <- matrix(c(
     9,  0.5,
   0.5, 0.49
), nrow = 2, byrow = TRUE)
