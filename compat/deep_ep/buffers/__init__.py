"""The buffer classes, each a translation onto one `expertway.Exchange`."""
