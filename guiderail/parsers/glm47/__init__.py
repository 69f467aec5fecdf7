"""GLM-4.7, and the later GLM models that write calls as it does."""
