"""What a tenant may do, how much of it, and what it has used."""
