"""Who may connect: a site's own key and its request, signing, renewal and removal."""
