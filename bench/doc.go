// Package bench compares httpretry with other retry libraries. It simulates
// faulty servers in virtual time, and benchmarks the overhead of a call.
//
// It consists of test files because testing/synctest requires a test.
// "make bench" rewrites the tables in docs/benchmarks.md and README.md, and the chart.
package bench
