"""Ways to turn a bag's instances into one prediction. `base` holds their contract."""
