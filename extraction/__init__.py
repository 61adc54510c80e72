"""Write a store from an existing encoder."""
