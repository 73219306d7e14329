"""`rlcore studio`: a recipe builder and a view of runs, in Streamlit. It runs none of the user's code."""
