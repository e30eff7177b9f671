# Deaths after cardiac surgery on infants: Table 1 of Luoma (2014), after Spiegelhalter et al., BUGS
# 0.5 Examples, Volume 1 (1996). Hospital A alone.
operations <- 47
deaths <- 0
