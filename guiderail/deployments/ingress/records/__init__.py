"""What is made of records: metrics, spans, and the store that `explain` reads."""
