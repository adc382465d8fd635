learned: true
