"""The buffer classes, each a translation onto an `expertway.Exchange` or onto Expertway's transfers."""
