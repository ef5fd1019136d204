"""An op's parameters, from its reference's annotations to its schema in the dispatcher."""
