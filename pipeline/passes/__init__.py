"""The passes, one to a file. `registry` names them and gives their order."""
