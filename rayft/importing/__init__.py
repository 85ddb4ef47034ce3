"""Other trainers' configs as rayft's. Every key is either carried over or named in a comment."""
