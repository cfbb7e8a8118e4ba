"""Programs that set up and maintain the checkout. They are not part of the wheel."""
