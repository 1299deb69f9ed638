"""From files as users have them to domains, labels and pixels."""
