"""What a paper needs beside its results: methods, a reporting checklist and model cards."""
