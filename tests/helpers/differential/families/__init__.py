"""Each family is a function from `Dice` to a `Program`, which is correct unless the dice hold a fault."""
