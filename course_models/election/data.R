# A poll by Taloustutkimus (January 2006), from slide 74 of Luoma (2014). The counts are its shares
# of the 1,123 people who named a candidate, rounded.
asked <- 1123
votes <- c(584, 225, 202, 112)
