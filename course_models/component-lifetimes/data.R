# Lifetimes from slide 55 of Luoma (2014). Three components had failed by the first inspection, at
# time 2.
limit <- 2
lifetime <- c(NA, NA, NA, 2.7, 3.7, 4, 4.7, 5.9, 6.6, 12.1)
outlived <- c(0, 0, 0, 1, 1, 1, 1, 1, 1, 1)
