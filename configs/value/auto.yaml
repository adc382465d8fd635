learned: auto
