"""What a folder of results holds, and the rules that read it. Nothing here imports torch."""
