"""How the arms of a route compare, and the guards that act on it."""
