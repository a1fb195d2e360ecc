"""Compare arrays with their references. Every other part may import this one, and it imports none of them."""
