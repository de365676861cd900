package failover_test

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/httpretry/httpretry/internal/testutil"
)

func TestSignedRequestKeepsHostHeader(t *testing.T) {
	type request struct{ query, header, value string }
	authorization := func(value string) request { return request{header: "Authorization", value: value} }
	for expectedHost, requests := range map[string]map[string]request{
		"a": {
			"AWS SigV4":            authorization("AWS4-HMAC-SHA256 Credential=id/20270101/r/s3/aws4_request, SignedHeaders=host, Signature=01"),
			"AWS SigV4a":           authorization("AWS4-ECDSA-P256-SHA256 Credential=id,SignedHeaders=host,Signature=01"),
			"AWS SigV2":            {query: "AWSAccessKeyId=id&SignatureVersion=2&Signature=c2ln%3D"},
			"S3 SigV2":             authorization("AWS id:c2ln"),
			"presigned":            {query: "X-Amz-SignedHeaders=host&X-Amz-Signature=01"},
			"presigned, lowercase": {query: "x-goog-signature=01"},
			"presigned, escaped":   {query: "X%2DAmz%2DSignatur%65=01"},
			"GOOG4":                authorization("GOOG4-RSA-SHA256 Credential=id, SignedHeaders=host, Signature=01"),
			"Azure HMAC":           authorization("HMAC-SHA256 Credential=id&SignedHeaders=x-ms-date;host&Signature=c2k="),
			"OAuth 1":              authorization(`OAuth oauth_consumer_key="id",oauth_signature="c2k%3D"`),
			"OAuth 1 query":        {query: "oauth_consumer_key=id&oauth_signature=c2k%3D"},
			"Hawk":                 authorization(`Hawk id="id", ts="1", nonce="n", mac="c2k="`),
			"Hawk bewit":           {query: "bewit=c2ln"},
			"Akamai EdgeGrid":      authorization("EG1-HMAC-SHA256 client_token=c;access_token=a;timestamp=1;nonce=n;signature=c2k="),
			"Oracle":               authorization(`Signature version="1",keyId="id",headers="date host",signature="c2k="`),
			"draft-cavage":         {header: "signature", value: `keyId="id",headers="host",signature="c2k="`},
			"RFC 9421":             {header: "Signature", value: "sig1=:c2k=:"},
			"DPoP":                 {header: "Dpop", value: "e30.e30.c2ln"},
			"Alibaba ACS3":         authorization("ACS3-HMAC-SHA256 Credential=id,SignedHeaders=host,Signature=01"),
			"Alibaba OSS4":         authorization("OSS4-HMAC-SHA256 Credential=id,AdditionalHeaders=host,Signature=01"),
			"Tencent TC3":          authorization("TC3-HMAC-SHA256 Credential=id, SignedHeaders=content-type;host, Signature=01"),
			"Tencent COS":          authorization("q-sign-algorithm=sha1&q-ak=id&q-header-list=host&q-url-param-list=&q-signature=01"),
			"Huawei":               authorization("SDK-HMAC-SHA256 Access=id, SignedHeaders=host, Signature=01"),
		},
		"b": {
			"Bearer":            authorization("Bearer token"),
			"base64 padding":    authorization("Basic c2Signature=="),
			"Azure Shared Key":  authorization("SharedKey account:c2k="),
			"Azure SAS":         {query: "sv=2025-01-05&sig=c2ln"},
			"webhook signature": {header: "Stripe-Signature", value: "t=1,v1=01"},
			"query value":       {query: "q=signature&mac=00:11:22:33:44:55"},
		},
	} {
		for name, c := range requests {
			testutil.RunSynctest(t, name, func(t *testing.T) {
				tr, hosts := newReplicas(t, faults["refused"], healthy, healthy)
				testutil.Do(tr, testutil.NewRequest(t.Context(), "GET", "http://a/?"+c.query, nil, cmp.Or(c.header, "Accept"), c.value))
				assert.Equal(t, expectedHost, hosts["b"].Requests[0].Host)
			})
		}
	}
}
