"""Step methods, one in each file. `interface` defines what they implement, and `registry` lists them."""
