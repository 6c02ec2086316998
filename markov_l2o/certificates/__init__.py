"""Claims, the δ budget, and the methods from runs to a certificate."""
