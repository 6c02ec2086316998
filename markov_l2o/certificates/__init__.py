"""Claims, the δ budget, and the routes from runs to a certificate."""
