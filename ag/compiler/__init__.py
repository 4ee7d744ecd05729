"""`compile`: trace, passes, memory plan, lowering, and the guards that say when to start again."""
