"""Input and output: tables, manifests, audio and the content-addressed cache."""
