fields:
  n: {multiple_of: 5}
  country: {not_listed: countries.txt}
checks:
  not_seven: {python: not_seven}
monitors:
  largest: {measure: max, field: n, window: 1m, every: 1m, max: 6}
