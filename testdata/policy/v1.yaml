empty: {}
extreme:
    AlsoRetry: []
    BaseDelay: 1ns
    MaxAttempts: 2147483647
    MaxBodyCopy: 9223372036854775807
    MaxWait: 2562047h47m16.854775807s
full:
    AlsoRetry:
        - 408
        - 409
    AttemptTimeout: 1s
    BaseDelay: 1.5µs
    DisableResume: true
    HedgeAfter: 60ms
    MaxAttempts: 3
    MaxBodyCopy: -1
    MaxDelay: 1.5s
    MaxWait: 2h0m0s
    NeverRetry:
        - 500
    Pace: true
    SafePOST: true
    StallTimeout: 1m0s
    UnsafePUT: true
