// Command browser makes one call with NewClient, for GOOS=js.
package main

import (
	"fmt"
	"log"
	"os"

	"github.com/httpretry/httpretry"
)

func main() {
	resp, err := httpretry.NewClient().Get(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(resp.StatusCode)
}
