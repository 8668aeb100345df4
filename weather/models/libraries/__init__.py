"""How the models of each library are opened. timm and transformers are imported only to open one of theirs."""
