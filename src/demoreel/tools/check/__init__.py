"""Find what is broken or suspect in a dataset. Each module yields Problems, which `report` makes findings of."""
