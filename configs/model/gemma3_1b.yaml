path: google/gemma-3-1b-it
