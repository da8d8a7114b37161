"""The web page and the HTTP endpoint of ``affectnet serve``, which need the extra ``serve``."""
