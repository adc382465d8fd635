learned: false
