// Package blackbox tests the internal mechanisms through the public API. It has only test files.
package blackbox
