"""Turn results into documents, and render those as text, HTML and figures."""
