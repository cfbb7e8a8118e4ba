"""CSV and TSV files: a picture's pixels, and perhaps its label, in each row."""
