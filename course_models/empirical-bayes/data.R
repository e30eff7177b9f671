# Deaths after cardiac surgery on infants: Table 1 of Luoma (2014), after Spiegelhalter et al., BUGS
# 0.5 Examples, Volume 1 (1996). Hospitals A to L.
operations <- c(47, 148, 119, 810, 211, 196, 148, 215, 207, 97, 256, 360)
deaths <- c(0, 18, 8, 46, 8, 13, 9, 31, 14, 8, 29, 24)
