"""What was decided at each site, and who hears of it."""
