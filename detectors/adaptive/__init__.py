"""Learn from known rows and an unlabelled pool which rows of the pool are novel. `learner` is the entry."""
