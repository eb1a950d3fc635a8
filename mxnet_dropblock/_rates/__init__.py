"""How the rate moves: the schedules, and what steps them."""
