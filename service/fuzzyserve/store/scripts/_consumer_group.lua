local GROUP, CONSUMER = 'fuzzyserve', 'writer'
